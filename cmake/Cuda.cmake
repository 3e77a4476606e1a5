# Enables the CUDA language if it is wanted and a recent enough toolkit is there.

set(oldest_cuda 12.8)
if(TINE_CUDA)
  # scripts/setup puts a toolkit here only on a machine that has none.
  if(NOT CUDAToolkit_ROOT AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/cuda/bin/nvcc)
    file(REAL_PATH ${PROJECT_SOURCE_DIR}/.venv/cuda CUDAToolkit_ROOT)
  endif()
  find_package(CUDAToolkit ${oldest_cuda} QUIET)
endif()
if(NOT TINE_CUDA)
  message(STATUS "CUDA back end: left out, as TINE_CUDA is off")
  return()
elseif(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "CUDA back end: left out, as no nvcc ${oldest_cuda} or later was found")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90) # machine code for both, and PTX for later cards
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
# Programs are linked as C, and need none of C++'s libraries.
set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "")
set(CMAKE_CUDA_LINKER_PREFERENCE_PROPAGATES OFF)
message(STATUS "CUDA back end: built with CUDA ${CUDAToolkit_VERSION}")
