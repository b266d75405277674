cmake_minimum_required(VERSION 3.26)
project(jax_norm LANGUAGES NONE)

set(JAX_NORM_CUDA_ARCHITECTURES "80;90;100" CACHE STRING
    "Compute capabilities to compile for. The highest also gets PTX, for later chips.")

# pip hides a build's warnings, so the package keeps the reason too.
function(install_without_kernels reason)
  message(WARNING "Installing jax_norm with its JAX path only: ${reason}.")
  file(WRITE "${CMAKE_BINARY_DIR}/_no_kernels.txt" "${reason}")
  install(FILES "${CMAKE_BINARY_DIR}/_no_kernels.txt" DESTINATION jax_norm)
  unset(CMAKE_CXX_COMPILER CACHE)  # Look again at the next build.
  unset(CMAKE_CUDA_COMPILER CACHE)
endfunction()

if(JAX_NORM_CUDA_ARCHITECTURES STREQUAL "none")
  install_without_kernels("JAX_NORM_CUDA_ARCHITECTURES was none")
  return()
endif()
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES
   OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 10))
  install_without_kernels("there was no C++20 compiler, such as g++ 10 or later")
  return()
endif()
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  install_without_kernels("there was no nvcc that works with the C++ compiler")
  return()
endif()

string(REGEX REPLACE "[, ]+" ";" architectures "${JAX_NORM_CUDA_ARCHITECTURES}")
foreach(architecture IN LISTS architectures)
  if(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
    message(FATAL_ERROR "JAX_NORM_CUDA_ARCHITECTURES takes numbers from 80 up, such as 90 or "
                        "\"80;90\", or none, not \"${architecture}\".")
  endif()
endforeach()
list(SORT architectures COMPARE NATURAL)
list(GET architectures -1 newest)
list(JOIN architectures " " architecture_text)

# Chips after sm_90 are assembled from its PTX. The kernels use nothing newer, and the PTX that nvcc
# writes for those chips makes them spill registers.
set(CMAKE_CUDA_ARCHITECTURES "${newest}-virtual")
foreach(architecture IN LISTS architectures)
  if(architecture GREATER 90)
    list(APPEND from_sm_90 "-gencode=arch=compute_90,code=sm_${architecture}")
  else()
    list(APPEND CMAKE_CUDA_ARCHITECTURES "${architecture}-real")
  endif()
endforeach()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib.version as v, os; print(v.__version__, os.path.dirname(v.__file__), sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(GET jaxlib 0 jaxlib_version)
list(GET jaxlib 1 jaxlib_directory)

# The kernels take most of the time. They are compiled without Python's flags, so that a compiler
# cache can share them among builds for several versions of Python.
add_library(kernels OBJECT
  src/host/batch_norm/backward.cu
  src/host/batch_norm/forward.cu
  src/host/row/merge.cu
  src/host/row_norm/backward.cu
  src/host/row_norm/forward.cu)
target_include_directories(kernels PRIVATE src)
target_compile_options(kernels PRIVATE ${from_sm_90})
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  src/host/batch_norm/handlers.cc
  src/host/batch_norm/problem.cc
  src/host/bind_planners.cc
  src/host/cuda/device.cc
  src/host/cuda/driver.cc
  src/host/cuda/kernel_set.cc
  src/host/ffi/call.cc
  src/host/ffi/handlers.cc
  src/host/module.cc
  src/host/region/buffers.cc
  src/host/region/library.cc
  src/host/region/row_handler.cc
  src/host/region/slab_handler.cc
  src/host/row/layout.cc
  src/host/row/planner.cc
  src/host/row/run.cc
  src/host/row_norm/handlers.cc
  src/host/row_norm/problem.cc
  src/host/saved_programs/frozen.cc
  src/host/saved_programs/old_calls.cc
  src/host/slab/layout.cc
  src/host/slab/planner.cc
  src/host/slab/run.cc
  src/host/slab/vectorization.cc)
target_link_libraries(_native PRIVATE kernels ${CMAKE_DL_LIBS})
target_include_directories(_native PRIVATE src)
target_include_directories(_native SYSTEM PRIVATE
  "${jaxlib_directory}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_native PRIVATE
  JAX_NORM_JAXLIB_VERSION="${jaxlib_version}" JAX_NORM_ARCHITECTURES="${architecture_text}")
target_compile_options(_native PRIVATE -Wall)
# At its default level, ptxas hoists these kernels' loads until it has to spill.
set_source_files_properties(src/host/row_norm/backward.cu src/host/row_norm/forward.cu
  PROPERTIES COMPILE_OPTIONS -Xptxas=--register-usage-level=2)
install(TARGETS _native LIBRARY DESTINATION jax_norm)
# Generated kernels include these. They lie beside the extension that was built from them.
install(DIRECTORY src/device DESTINATION jax_norm/_include)
