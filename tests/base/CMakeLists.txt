tine_add_test(test_base test_base.c)
