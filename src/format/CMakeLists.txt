tine_add_part(format SOURCES format.c quantised.c rounding.c weight.c)
set_source_files_properties(rounding.c PROPERTIES COMPILE_OPTIONS -fno-trapping-math) # for vectors
