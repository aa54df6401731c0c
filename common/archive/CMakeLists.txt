tl_library(archive SOURCES archive.cc folder_writer.cc PUBLIC tl_base tl_messages PRIVATE OpenSSL::Crypto)
