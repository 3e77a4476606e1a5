# libtine, static and shared. Each folder adds its part with tine_add_part.
add_library(tine_static STATIC)
add_library(tine_shared SHARED)
add_library(tine::tine ALIAS tine_static)
foreach(library tine_static tine_shared)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME tine LINKER_LANGUAGE C)
  target_include_directories(${library} PUBLIC ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${library} PRIVATE tine_settings Threads::Threads m)
endforeach()

pkg_check_modules(JSON_C REQUIRED IMPORTED_TARGET GLOBAL json-c>=0.15)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8>=10.40)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

foreach(folder base format checkpoint text/tokenizer text/template image program models backend
    tune runtime)
  add_subdirectory(${folder})
endforeach()
