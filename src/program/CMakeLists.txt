tine_add_part(program SOURCES builder.c cut.c memory_plan.c mixed.c program.c)
