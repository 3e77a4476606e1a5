tine_add_test(test_base test_base.c)
tine_add_test(test_threads test_threads.c)
