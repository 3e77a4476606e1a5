# C tests run under CTest. The Python tests beside them drive the programs built here.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# tine_add_driver(NAME source...): a program that may call the library's internals.
function(tine_add_driver name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE tine_settings tine_static)
endfunction()

# tine_add_test(NAME source...): a cmocka program. It exits with 77 to say that it skipped.
function(tine_add_test name)
  tine_add_driver(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

foreach(folder base tokenizer template kernels models runtime app)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
