# Messages and services are apart, so that only the few files that make calls see gRPC's headers.
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

set(protos job plan snapshot stacks errand rank control state services)
list(TRANSFORM protos REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/\\1.proto" OUTPUT_VARIABLE inputs)
list(TRANSFORM protos REPLACE "(.+)" "${generated}/proto/\\1.pb.cc" OUTPUT_VARIABLE sources)
list(TRANSFORM protos REPLACE "(.+)" "${generated}/proto/\\1.pb.h" OUTPUT_VARIABLE headers)
set(services ${generated}/proto/services.grpc.pb.cc ${generated}/proto/services.grpc.pb.h)

add_custom_command(OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out=${generated} ${inputs}
  DEPENDS ${inputs})
add_custom_command(OUTPUT ${services}
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --grpc_out=${generated}
          --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${CMAKE_CURRENT_SOURCE_DIR}/services.proto
  DEPENDS ${inputs})

add_library(tl_messages STATIC ${sources} ${headers})
target_include_directories(tl_messages SYSTEM PUBLIC ${generated})
target_link_libraries(tl_messages PUBLIC protobuf::libprotobuf)

add_library(tl_services STATIC ${services})
target_link_libraries(tl_services PUBLIC tl_messages PkgConfig::GRPC)
