tine_add_driver(dump_logits dump_logits.c)
tine_add_driver(count_routes count_routes.c)
tine_add_driver(dump_weights dump_weights.c)
tine_add_driver(dump_answers dump_answers.c)
