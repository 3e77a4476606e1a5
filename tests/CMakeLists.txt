# C tests run under CTest. The Python tests beside them drive the programs built here.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_library(tine_test_support STATIC support/rig.c)
target_include_directories(tine_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tine_test_support PUBLIC tine_settings tine_static)

# tine_add_driver(NAME source...): a program that may call the library's internals.
function(tine_add_driver name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE tine_test_support)
endfunction()

# tine_add_test(NAME source...): a cmocka program. It exits with 77 to say that it skipped.
function(tine_add_test name)
  tine_add_driver(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# tine_add_device_test(NAME DEVICES device... SOURCES source...): the same, run on each device.
function(tine_add_device_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "DEVICES;SOURCES")
  tine_add_driver(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE PkgConfig::CMOCKA)
  foreach(device ${test_DEVICES})
    add_test(NAME ${name}_${device} COMMAND ${name} ${device})
    set_tests_properties(${name}_${device} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

# tine_wrap_allocations(NAME): lets the program use support/failing_memory.h.
function(tine_wrap_allocations name)
  target_sources(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/support/failing_memory.c)
  target_link_options(${name} PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
endfunction()

foreach(folder base tokenizer template image kernels models tune runtime)
  add_subdirectory(${folder})
endforeach()
