/* The agreement on a communicator's successor (src/collectives/recovery), for spin.
 *
 *   spin -run -DSAFETY agreement.pml                       no two sides go on
 *   spin -DRESET_IS_DEATH -run -DSAFETY agreement.pml      finds two sides
 *   spin -DPLEDGE_IS_IGNORED -run -DSAFETY agreement.pml   so does this
 *   spin -DEXCLUSION_IS_PROOF -run -DSAFETY agreement.pml  and this
 *
 * Each ballot is a process, whose coordinator is any rank. Ballots overlap freely. An order and the
 * vote that answers it are one step; one that is lost is a step that is never taken, and a ballot
 * may end after any step.
 *
 * Cuts and resets have no state. Each time a coordinator turns to a rank it may meet either, so
 * they come and go on any link, in any direction, at any moment. A stopped rank looks like a cut.
 * A death shows only through a proof, so a rank dies just as its death is proven: until then it
 * looks like a cut too. Which ranks are members is never decided by who is alive. */

#define RANKS 4
#ifndef BALLOTS
#define BALLOTS 2
#endif

/* RankState::successor: 0, PLEDGED, or 1 + the ballot that built the successor. */
#define PLEDGED 1
#define BIT(rank) (1 << (rank))
#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1) + ((set) >> 3 & 1))
#define LOWEST(set) ((set) & (16 - (set)))

byte dead;    /* A set of ranks, as are the next and a ballot's. */
byte gone_on; /* Those that use the successor in their word. */
bool has_excluded;
byte word[RANKS];
byte promised[RANKS];
byte obeyed[RANKS];
byte accepted[RANKS];
byte built[RANKS];

#define TAKES_PART(rank) (!(dead & BIT(rank)) && word[rank] <= PLEDGED)

/* Succession::conclude. A second successor is allowed only once a caller has said, truly, that
 * those who had gone on with the first are dead. */
inline conclude(rank, successor) {
  word[rank] = 1 + (successor);
  if
  :: built[rank] == (successor) -> gone_on = gone_on | BIT(rank)
  :: else
  fi;
  for (other : 0 .. RANKS - 1) {
    assert(!(gone_on & BIT(other)) || word[other] == word[rank] ||
           (has_excluded && (dead & BIT(other))))
  }
  other = 0
}

/* Electorate::standing_of, for a rank whose last word is known. */
inline count_as_dead(rank) {
  if
  :: word[rank] == 0
#ifdef PLEDGE_IS_IGNORED
  :: word[rank] == PLEDGED
#else
  :: word[rank] == PLEDGED -> absent = absent | BIT(rank)
#endif
  :: else -> absent = absent | BIT(rank); unproven = true
  fi
}

proctype ballot(byte number) {
  byte coordinator, rank, other;
  byte members, absent; /* The absent keep their votes. */
  bool unproven;        /* One of them may be running. */
  byte latest, value;

  atomic {
    select (coordinator : 0 .. RANKS - 1);
    if
    :: TAKES_PART(coordinator) && promised[coordinator] < number
    :: else -> goto over
    fi
  }

  /* The invitation. */
  do
  :: atomic {
       rank < RANKS ->
       if
       :: TAKES_PART(rank) && promised[rank] < number ->
          promised[rank] = number;
          members = members | BIT(rank);
          if
          :: obeyed[rank] > latest || (obeyed[rank] == latest && accepted[rank] > value) ->
             latest = obeyed[rank];
             value = accepted[rank]
          :: else
          fi
       /* A cut. */
       :: rank != coordinator -> absent = absent | BIT(rank); unproven = true
       /* A reset or a refusal. */
       :: rank != coordinator ->
#ifdef RESET_IS_DEATH
          count_as_dead(rank)
#else
          absent = absent | BIT(rank); unproven = true
#endif
       /* A witness on its host, or its farewell. */
       :: rank != coordinator -> dead = dead | BIT(rank); count_as_dead(rank)
       /* The caller's word, which cannot say what the rank had accepted. */
       :: rank != coordinator ->
          dead = dead | BIT(rank);
          has_excluded = true;
#ifndef EXCLUSION_IS_PROOF
          absent = absent | BIT(rank)
#endif
       :: rank == coordinator && !(TAKES_PART(rank) && promised[rank] < number) -> goto over
       fi;
       rank++
     }
  :: atomic {
       rank == RANKS ->
       if /* lack_of_quorum */
       :: !unproven || COUNT(members) > COUNT(absent) ||
          (COUNT(members) == COUNT(absent) && LOWEST(members) < LOWEST(absent))
       :: else -> goto over
       fi;
       rank = 0; absent = 0; unproven = false; latest = 0;
       break
     }
  od;

  /* All members build a successor, unless one may have been chosen already. */
  do
  :: atomic {
       value == 0 && rank < RANKS ->
       if
       :: !(members & BIT(rank))
       :: (members & BIT(rank)) && TAKES_PART(coordinator) && TAKES_PART(rank) &&
          promised[rank] == number ->
          obeyed[rank] = number; accepted[rank] = 0; built[rank] = number
       :: else -> goto over
       fi;
       rank++
     }
  :: atomic { value == 0 && rank == RANKS -> value = number; rank = 0; break }
  :: atomic { value != 0 -> break }
  od;

  /* All accept it, in any order, and each pledges first. */
  do
  :: atomic {
       members != 0 ->
       select (rank : 0 .. RANKS - 1);
       if
       :: !(members & BIT(rank)) || (rank != coordinator && (members & BIT(coordinator)))
       :: else ->
          if
          :: TAKES_PART(rank) && promised[rank] == number ->
             word[rank] = PLEDGED; obeyed[rank] = number; accepted[rank] = value;
             members = members & ~BIT(rank)
          :: else -> goto over
          fi
       fi;
       rank = 0
     }
  :: atomic {
       members == 0 ->
       if
       :: TAKES_PART(coordinator) -> conclude(coordinator, value); break
       :: else -> goto over
       fi
     }
  od;

  /* The decision reaches any of the others, at any time, or never. */
  do
  :: atomic {
       select (rank : 0 .. RANKS - 1);
       if
       :: TAKES_PART(rank) && built[rank] == value -> conclude(rank, value)
       :: else
       fi;
       rank = 0
     }
  od;

over:
  atomic {
    coordinator = 0; rank = 0; members = 0; absent = 0; unproven = false; latest = 0; value = 0
  }
}

init {
  byte number;
  atomic {
    for (number : 1 .. BALLOTS) { run ballot(number) }
  }
}
