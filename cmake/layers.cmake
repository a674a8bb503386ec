# Declares what each directory may link and include. docs/architecture.md explains the layers.

# declare_layer(DIRECTORY DEPENDENCIES...): a dependency is a layer, a library, or one target or
# header of a layer. A file belongs to the deepest declared directory that contains it. Undeclared
# directories, such as cli/ and tests/, may depend on anything, and no layer may depend on them.
macro(declare_layer directory)
  list(APPEND layers ${directory})
  set(dependencies_${directory} ${directory} ${ARGN})
endmacro()

# declare_library(NAME PATTERN): an external library whose targets and headers start with PATTERN.
macro(declare_library name pattern)
  list(APPEND libraries ${name})
  set(pattern_${name} "^(${pattern})")
endmacro()

declare_library(abseil "absl[:/]")
declare_library(gRPC "gRPC::|protobuf::|grpc(pp)?/|google/protobuf/|.*[.]pb[.]h$")
declare_library(Highway "hwy[:/]")
declare_library(Eigen "Eigen3::|Eigen/")
declare_library(CUDA "CUDA::|cuda(_runtime|_runtime_api|_fp16|_bf16)?[.]h$")

declare_layer(core abseil)
declare_layer(platform abseil)
declare_layer(proto abseil core platform gRPC)
declare_layer(kernels/codec narrowcast/activation.h narrowcast/dtype.h narrowcast/format.h)
declare_layer(kernels/cpu abseil core platform kernels kernels/codec Highway)
declare_layer(kernels/cuda abseil core platform kernels kernels/codec CUDA)
declare_layer(kernels/solver abseil core platform kernels kernels/codec kernels/cpu Highway Eigen)
declare_layer(kernels abseil core platform kernels/codec kernels/cpu kernels/cuda)
declare_layer(server abseil core platform proto gRPC kernels/solver
  narrowcast_backend narrowcast/backend.h narrowcast/cancellation_scope.h)
declare_layer(client/cpp abseil core platform proto gRPC)
declare_layer(reference abseil core)
declare_layer(checkpoint abseil core platform client/cpp)
declare_layer(checkpoint/compare abseil core platform client/cpp checkpoint)
declare_layer(conformance abseil core reference)
declare_layer(conformance/offline abseil core platform reference conformance checkpoint)
declare_layer(conformance/remote abseil core platform reference conformance client/cpp proto gRPC)
declare_layer(bench abseil core platform kernels kernels/cpu kernels/cuda kernels/solver client/cpp gRPC
  Highway CUDA)

# Sets `result` to the layer of `path`, which is relative to the project root, or to `path` if it
# belongs to no layer.
function(get_layer path result)
  set(directory "${path}")
  while(directory AND NOT directory IN_LIST layers)
    cmake_path(GET directory PARENT_PATH directory)
  endwhile()
  if(NOT directory)
    set(directory "${path}")
  endif()
  set(${result} "${directory}" PARENT_SCOPE)
endfunction()

# Fails the build if `layer` may not use the target or header `name`. `path` is its location in the
# project, or empty if it is external. `message_prefix` identifies the file or target that uses it.
function(check_dependency message_prefix layer name path)
  get_layer("${path}" owner)
  foreach(library IN LISTS libraries)
    if(NOT path AND name MATCHES "${pattern_${library}}")
      set(owner ${library})
    endif()
  endforeach()
  if(owner AND NOT owner IN_LIST dependencies_${layer} AND NOT name IN_LIST dependencies_${layer})
    message(SEND_ERROR
      "${message_prefix} ${name}, but ${layer} may not use ${owner}. See cmake/layers.cmake.")
  endif()
endfunction()
