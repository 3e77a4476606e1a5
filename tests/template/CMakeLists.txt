tine_add_driver(template_driver driver.c)
