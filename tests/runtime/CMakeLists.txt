tine_add_test(test_answer test_answer.c)
foreach(name requests sharing turmoil)
  tine_add_device_test(test_${name} DEVICES ref cpu cuda SOURCES test_${name}.c jobs.c)
endforeach()
