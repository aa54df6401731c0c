tl_library(service SOURCES http_server.cc service_manager.cc PUBLIC tl_base
  PRIVATE OpenSSL::SSL PkgConfig::HTTPLIB PkgConfig::SYSTEMD)
