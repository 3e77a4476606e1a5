# The settings that all of Tine's own code is built with, and how the library is put together.

add_library(tine_settings INTERFACE)
target_include_directories(tine_settings INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(tine_settings INTERFACE
  $<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE> TINE_VERSION="${PROJECT_VERSION}")

set(c_options -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla
  -fno-math-errno)
if(TINE_WERROR)
  list(APPEND c_options -Werror)
endif()
if(TINE_SANITIZE)
  list(APPEND c_options -fsanitize=${TINE_SANITIZE} -fno-sanitize-recover=all
    -fno-omit-frame-pointer)
  target_link_options(tine_settings INTERFACE -fsanitize=${TINE_SANITIZE})
endif()
target_compile_options(tine_settings INTERFACE "$<$<COMPILE_LANGUAGE:C>:${c_options}>")
# A project that embeds Tine and names no build type would otherwise get unoptimised kernels.
target_compile_options(tine_settings INTERFACE $<$<CONFIG:>:-O3>)

# tine_add_part(NAME SOURCES file... [LIBRARIES library...])
# Compiles sources once, as the target tine_NAME, for both the static and the shared library.
function(tine_add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;LIBRARIES")
  add_library(tine_${name} OBJECT ${part_SOURCES})
  target_link_libraries(tine_${name} PRIVATE tine_settings ${part_LIBRARIES})
  target_link_libraries(tine_static PRIVATE tine_${name})
  target_link_libraries(tine_shared PRIVATE tine_${name})
endfunction()
