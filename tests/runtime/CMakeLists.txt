tine_add_test(test_answer test_answer.c)
tine_add_device_test(test_requests DEVICES ref cpu cuda SOURCES test_requests.c)
