tine_add_test(test_tuner fake_device.c test_tuner.c)
