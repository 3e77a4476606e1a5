# Examples see the library as an outside project does: through tine.h alone.
add_executable(example_chat chat.c)
target_link_libraries(example_chat PRIVATE tine::tine tine_settings)
