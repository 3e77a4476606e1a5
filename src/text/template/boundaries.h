/* Where a chat's messages meet in its rendered text, whatever the template. While it renders, each
 * byte of a message has an origin that tells the message from its neighbours. */
#ifndef TN_TEMPLATE_BOUNDARIES_H
#define TN_TEMPLATE_BOUNDARIES_H

#include "text/template/chat.h"
#include "text/template/request.h"

enum {
    ORIGIN_REQUEST = 1, /* but of no message that is known; 0 is the template */
    ORIGIN_FIRST_MESSAGE,
    ORIGIN_CYCLE = (UINT8_MAX - ORIGIN_FIRST_MESSAGE) / TURN_KINDS,
};

static inline uint8_t tn_message_origin(uint32_t index, tn_chat_turn turn) {
    return (uint8_t)(ORIGIN_FIRST_MESSAGE + index % ORIGIN_CYCLE * TURN_KINDS + turn);
}

/* Finds the boundaries in a `from_message` that holds such origins, and leaves plain flags there.
 */
void tn_chat_find_boundaries(tn_chat_prompt *prompt);

#endif
