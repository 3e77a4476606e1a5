# Examples see the library as an outside project does: through tine.h alone.
foreach(example chat embed)
  add_executable(example_${example} ${example}.c)
  target_link_libraries(example_${example} PRIVATE tine::tine tine_settings)
endforeach()
