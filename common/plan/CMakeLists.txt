tl_library(plan
  SOURCES activations.cc advice.cc attention.cc buckets.cc cost_model.cc forecast.cc layout_search.cc memory.cc mesh.cc
          notices.cc outline.cc ownership.cc parameter_layout.cc plan_json.cc planner.cc program.cc rates.cc schedule.cc
          settings.cc shard_moves.cc sizing.cc snapshots.cc stage_blocks.cc stages.cc timetable.cc verify.cc
          verify_shard_moves.cc zero.cc
  PUBLIC tl_spec)
