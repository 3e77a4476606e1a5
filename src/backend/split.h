/* One engine made of two, a card's and its host's, each of which runs a part of the program. */
#ifndef TN_BACKEND_SPLIT_H
#define TN_BACKEND_SPLIT_H

#include "backend/engine.h"
#include "program/cut.h"

/* Turns an engine that is open on a card, and not yet prepared, into a split one. Its `parts` are
 * by side. Cut it and assign it as a whole; then prepare each part, and last the whole. It samples
 * and reads values on the card, and is neither tuned nor measured but through its parts. */
tine_status tn_split_open(tn_engine *engine, const tn_backend *host,
                          const tn_device_options *options, tine_error *error);

/* Gives each part its program, in place of any earlier one. The last op must be on the card. */
tine_status tn_split_cut(tn_engine *engine, const tn_program *whole, const tn_side *sides,
                         tine_error *error);

#endif
