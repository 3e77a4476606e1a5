tine_add_part(format SOURCES format.c quantised.c weight.c)
