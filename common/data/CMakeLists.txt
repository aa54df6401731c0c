tl_library(data
  SOURCES bare_tokens.cc chat_encoder.cc chat_setup.cc checked_file.cc chunk_encoder.cc corpus.cc data_files.cc examples.cc file_stream.cc glob.cc input_files.cc
          json_lines.cc model_tokenizer.cc rows.cc datasets.cc sample_order.cc
          stream_samples.cc text_reader.cc token_cache.cc token_file.cc token_formats.cc
          token_writer.cc
  PUBLIC tl_tokenizer tl_messages)
