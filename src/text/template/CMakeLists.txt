tine_add_part(template
  SOURCES
    boundaries.c chat.c habits.c request.c
    lexer.c parse_expression.c parse_statement.c parser.c scope.c
    access.c evaluate.c execute.c loop.c vm.c
    builtin.c filters_list.c filters_number.c filters_text.c globals.c methods.c predicates.c
    tojson.c
    dict.c format.c operators.c print.c sequence.c string_ops.c unicode.c value.c
  LIBRARIES PkgConfig::UTF8PROC)
