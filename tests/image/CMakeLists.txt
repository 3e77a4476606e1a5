tine_add_driver(image_driver image_driver.c)

tine_add_driver(prompt_driver prompt_driver.c)
tine_wrap_allocations(prompt_driver)
