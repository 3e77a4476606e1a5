tine_add_part(format SOURCES format.c weight.c)
