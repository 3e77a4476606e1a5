tine_add_driver(dump_logits dump_logits.c)
