/* Machines with a card, made of the back ends that run here. */
#ifndef TN_TESTS_MACHINES_H
#define TN_TESTS_MACHINES_H

#include "runtime/placement.h"

/* With `cuda`, the real one. With `ref`, card and host are both that. With `cpu`, the card takes
 * and gives values as a real one does: through memory of its own, padded, and some in bfloat16. */
tn_machine machine_for(tine_device device);

#endif
