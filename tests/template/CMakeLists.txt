tine_add_driver(template_driver driver.c)

tine_add_test(test_chat_memory test_chat_memory.c)
target_link_options(test_chat_memory PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
