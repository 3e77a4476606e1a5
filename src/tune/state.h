/* The tuner's state, for the files of this folder. */
#ifndef TN_TUNE_STATE_H
#define TN_TUNE_STATE_H

#include "tune/profile.h"
#include "tune/race.h"
#include "tune/tuner.h"

struct tn_tuner {
    tn_listener listener;
    tn_track track;
    tn_keys keys;
    tn_profile profile; /* its path is "" if there is no folder */
    bool thorough;      /* it has been asked to measure everything */
};

#endif
