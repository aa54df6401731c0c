#include "common/spec/foreign_keys.h"

#include <algorithm>

#include "common/base/text.h"

namespace tlcoord {
namespace {

constexpr ForeignKeys kForeignKeys[] = {
    // The model and the data.
    {"model_name_or_path base_model",
     "use 'model.name' for a model on the Hub, or 'model.path' for a folder"},
    {"model_revision revision_of_model", "use 'model.revision'"},
    {"tokenizer_name_or_path tokenizer_name tokenizer_config", "use 'data.tokenizer'"},
    {"datasets dataset_name train_file pretraining_dataset", "use 'data.train', which takes local files"},
    {"test_datasets validation_file", "use 'data.validation', which takes local files"},
    {"val_set_size", "use 'data.validation_split', which is a fraction"},
    {"max_length max_seq_length sequence_len block_size", "use 'data.sequence_length'"},
    {"packing sample_packing padding_free",
     "remove it: examples are always packed without padding, which changes no result"},
    {"completion_only_loss train_on_inputs",
     "use 'data.loss_on' for chats; the loss of a prompt-completion example always covers only its "
     "completion"},
    {"assistant_only_loss roles_to_train", "use 'data.loss_on'; by default only assistant turns count"},
    {"chat_template_path chat_template_jinja", "use 'data.chat_template', which is a Jinja file"},
    {"data_seed", "use 'train.seed'"},

    // Batches and the length of the run.
    {"per_device_train_batch_size per_device_eval_batch_size eval_batch_size",
     "use 'train.micro_batch_size' for the sequences in one forward pass, and 'train.global_batch_size' for "
     "those in an optimizer step over all devices"},
    {"gradient_accumulation_steps",
     "set 'train.global_batch_size' to the sequences in an optimizer step; gradients are then accumulated "
     "over that / ('train.micro_batch_size' × 'parallel.dp') micro-batches"},
    {"auto_find_batch_size", "use 'train.micro_batch_size: auto', which is the default"},
    {"max_steps", "use 'train.steps'"},
    {"num_train_epochs num_epochs", "use 'train.epochs'"},

    // The optimizer.
    {"learning_rate", "use 'train.optimizer.lr'"},
    {"lr_scheduler_type lr_scheduler",
     "use 'train.optimizer.schedule', which is constant, cosine, linear or wsd"},
    {"lr_scheduler_kwargs cosine_min_lr_ratio", "use 'train.optimizer.min_lr' for the final learning rate"},
    {"warmup_ratio", "give 'train.optimizer.warmup_steps' a percentage, such as 3%"},
    {"max_grad_norm", "use 'train.optimizer.grad_clip'"},
    {"router_aux_loss_coef moe_aux_loss_coeff", "use 'train.router_aux_loss'"},
    {"output_router_logits", "use 'train.router_aux_loss'; the auxiliary loss is on unless that is 0"},
    {"moe_expert_capacity_factor capacity_factor",
     "remove it: no token is dropped, and memory does not depend on the routing"},
    {"adam_beta1 adam_beta2", "give both betas in one list, as in 'train.optimizer.betas: [0.9, 0.95]'"},
    {"adam_epsilon", "use 'train.optimizer.eps'"},
    {"optim", "AdamW is the only optimizer; its settings are under 'train.optimizer'"},

    // Precision, memory and parallelism.
    {"bf16 torch_dtype dtype", "use 'precision: bf16' or 'precision: fp32'"},
    {"fp16 fp8", "tlcoord has neither fp16 nor fp8; use 'precision: bf16'"},
    {"activation_checkpointing gradient_checkpointing_kwargs",
     "use 'memory.gradient_checkpointing: true', which takes no options"},
    {"activation_offloading", "use 'memory.strategy: extreme'"},
    {"zero_stage zero_optimization deepspeed fsdp fsdp_config fsdp_version",
     "use 'parallel.zero', where 3 is FSDP; 'memory.offload' offloads the optimizer state"},
    {"dp_shard_size data_parallel_shard_degree",
     "use 'parallel.zero: 3', with 'parallel.zero_group' for HSDP"},
    {"ep_size expert_parallel_size expert_model_parallel_size expert_parallel_degree", "use 'parallel.ep'"},
    {"tensor_parallel_size", "use 'parallel.tp'"},
    {"sp sequence_parallelism",
     "use 'parallel.sequence_parallel' as in Megatron-LM, or 'parallel.cp' as in DeepSpeed-Ulysses"},
    {"dp_replicate_size", "use 'parallel.dp'"},
    {"context_parallel_size sequence_parallel_degree", "use 'parallel.cp'"},
    {"flash_attention attn_implementation",
     "remove it: on GPUs, attention is fused wherever cuDNN supports the model"},
    {"use_peft lora_target_linear", "use 'lora: true', which adapts all linear layers but the head"},
    {"lora_r r", "use 'lora.rank'"},
    {"lora_alpha", "use 'lora.alpha'"},
    {"lora_target_modules target_modules", "use 'lora.targets'"},
    {"use_rslora peft_use_rslora", "use 'lora.rslora'"},
    {"lora_dropout dropout", "remove it: the built-in engine has no dropout"},
    {"lora_model_dir", "use 'model.adapter'"},
    {"load_in_4bit load_in_8bit", "the built-in engine cannot quantise weights"},
    {"use_cpu no_cuda", "use 'resources.device: cpu'"},
    {"ddp_timeout", "use 'communication.timeout'"},
    {"ddp_backend", "use 'communication.backend'"},
    {"ddp_bucket_cap_mb", "use 'communication.bucket_size'"},

    // Saving, validation and logging.
    {"output_dir", "use 'output'"},
    {"run_name", "use 'name'"},
    {"save_steps save_strategy saves_per_epoch",
     "use 'fault_tolerance.checkpoint_every', which is a number of steps or a time"},
    {"save_total_limit", "use 'fault_tolerance.keep_checkpoints'"},
    {"resume_from_checkpoint auto_resume_from_checkpoints overwrite_output_dir",
     "remove it: a job always resumes from the newest checkpoint in its 'output', unless you pass --fresh"},
    {"eval_steps eval_strategy evaluation_strategy evals_per_epoch",
     "use 'train.validate_every', which is a number of steps"},
    {"load_best_model_at_end metric_for_best_model",
     "remove it: the step with the lowest validation loss is always kept, in best/ under 'output'"},
    {"logging_steps logging_strategy logging_dir",
     "remove it: every step is logged to metrics.jsonl in 'output'"},
    {"report_to wandb_project",
     "remove it: every step is logged to tensorboard/ in 'output', which Weights & Biases can sync"},
    {"push_to_hub hub_model_id", "tlcoord does not upload; the trained model is in model/ under 'output'"},
};

}  // namespace

std::span<const ForeignKeys> foreign_job_keys() { return kForeignKeys; }

std::string advice_for_foreign_key(const std::string& key) {
  for (const auto& [names, advice] : kForeignKeys) {
    if (std::ranges::count(split(names, ' '), key) > 0) return std::string(advice);
  }
  return "";
}

}  // namespace tlcoord
