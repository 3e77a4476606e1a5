tine_add_part(program SOURCES builder.c memory_plan.c mixed.c program.c)
