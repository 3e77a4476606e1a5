tine_add_test(test_tuner fake_device.c step_rules.c test_tuner.c)
tine_add_test(test_trials fake_device.c odd_programs.c step_rules.c test_trials.c)
