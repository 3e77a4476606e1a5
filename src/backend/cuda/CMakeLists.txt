if(NOT CMAKE_CUDA_COMPILER_LOADED)
  return()
endif()

tine_add_part(cuda
  SOURCES
    attention.c backend.c blas.c ceilings.c cudnn.c cudnn_attention.c delta.c driver.c
    elementwise.c executors.c experts.c linear.c resident.c steps.c stores.c tokens.c trials.c weights.c
    kernels/batch.cu kernels/decode.cu kernels/delta_chunked.cu kernels/delta_recurrent.cu
    kernels/elementwise.cu kernels/experts_matmul.cu kernels/experts_matvec.cu kernels/matmul.cu
    kernels/matvec.cu kernels/memory.cu kernels/prefill.cu kernels/routes.cu kernels/rows.cu
    kernels/sample.cu kernels/widen.cu
  LIBRARIES CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(tine_cuda PRIVATE TINE_CUDA_LIBRARY_FOLDER="${CUDAToolkit_LIBRARY_DIR}")
target_compile_definitions(tine_backend PRIVATE TINE_WITH_CUDA)

# Hopper's own instructions exist on no other card, so neither does code that uses them.
tine_add_part(cuda_hopper
  SOURCES kernels/experts_hopper.cu kernels/flash_hopper.cu kernels/resident.cu)
set_target_properties(tine_cuda_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(tine_cuda_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)

# The launchers use nothing that needs C++'s run-time library.
set(cuda_options -Xcompiler=-Wall,-fno-exceptions,-fno-rtti,-fno-threadsafe-statics)
if(TINE_WERROR)
  list(APPEND cuda_options --Werror=all-warnings -Xcompiler=-Werror)
endif()
target_compile_options(tine_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
target_compile_options(tine_cuda_hopper PRIVATE ${cuda_options})
