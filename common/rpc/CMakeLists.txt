tl_library(access SOURCES access_file.cc PUBLIC tl_spec PRIVATE OpenSSL::Crypto)
tl_library(rpc SOURCES channel.cc resolver.cc PUBLIC tl_access tl_services)
