/* Makes one of the library's allocations fail, in a program that tine_wrap_allocations links. */
#ifndef TN_TESTS_FAILING_MEMORY_H
#define TN_TESTS_FAILING_MEMORY_H

/* So many more succeed, and then one fails. Negative: none will. For one thread. */
extern long allocations_left;

#endif
