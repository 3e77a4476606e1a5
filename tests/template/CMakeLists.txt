tine_add_driver(template_driver driver.c)

tine_add_test(test_chat_memory test_chat_memory.c)
tine_wrap_allocations(test_chat_memory)
