# A profile holds only for the kernels that it timed, so the build names them by a hash.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/src/backend/* ${PROJECT_SOURCE_DIR}/src/base/threads.*)
set(toolchain "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION} ${CMAKE_CUDA_COMPILER_VERSION}")
string(APPEND toolchain " ${CMAKE_BUILD_TYPE} ${CMAKE_C_FLAGS} ${CMAKE_CUDA_FLAGS} ${TINE_SANITIZE}")
add_custom_command(OUTPUT kernel_build.c
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${kernel_sources}" "-DTOOLCHAIN=${toolchain}"
    -DOUTPUT=kernel_build.c -P ${PROJECT_SOURCE_DIR}/cmake/HashKernels.cmake
  DEPENDS ${kernel_sources} ${PROJECT_SOURCE_DIR}/cmake/HashKernels.cmake
  VERBATIM)

tine_add_part(tune
  SOURCES cast.c compare.c families.c keys.c profile.c race.c report.c routes.c stage.c
    tuner.c whole_steps.c ${CMAKE_CURRENT_BINARY_DIR}/kernel_build.c
  LIBRARIES PkgConfig::XXHASH)
