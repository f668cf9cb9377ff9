// Works along the middle axis of [outer, length, inner]. A line is folded PASSES times into a
// `State`, and then gives one result (COLLAPSES) or one for each element.
//
// The file before this one gives `State`, `start`, `term`, `join`, `settle` and `finish`.
// `State` must be a number or a vector, for the reason that prelude.cl gives.
//
// A vector's lanes lie ALONG one line, or belong to as many lines side by side. With TEAMS, `team`
// items share a line and meet in local memory. An item loads HELD vectors at a time, and if that is
// all of its share, the line is read from memory only once.

#define LINES (ALONG ? 1 : WIDTH)
#define LINE_OF(lane) (ALONG ? 0 : (lane))

typedef LANES(INPUT) Inputs;

// `first` is the line's offset, and `member` the item's place in its team.
typedef struct { bool is_real; int number, first, member; } Line;

INLINE Line find_line(Operands o) {
    Line line;
    uint index = get_global_id(0);
    const int beside = TEAMS ? split(&index, o.abreast) : 0;
    line.member = TEAMS ? split(&index, o.team) : 0;
    index = TEAMS ? index * o.abreast.value + beside : index;
    line.is_real = index < o.lines;
    line.number = index = min(index, (uint)o.lines - 1);
    const int column = split(&index, o.columns);
    line.first = index * o.places * o.step + column * WIDTH;
    return line;
}

#define TEAM (TEAMS ? (int)o.team.value : 1)
#define EACH_CHUNK(chunk) for (uint chunk = line.member; chunk < o.places; chunk += HELD * TEAM)
#define PLACE (chunk + i * TEAM)
#define POSITION(lane) (ALONG ? PLACE * WIDTH + (lane) : PLACE)

INLINE void load_chunk(Operands o, Line line, uint chunk, Inputs *held) {
    FOR_EACH(i, HELD) if (PLACE < o.places)
        held[i].all = LOAD(INPUT, o.x + line.first + PLACE * o.step);
}

#if TEAMS
INLINE void meet(Operands o, Line line, int pass, State *totals, local State *shared) {
    const int item = get_local_id(0);
    FOR_EACH(n, LINES) shared[n * GROUP + item] = totals[n];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int gap = TEAM / 2; gap; gap /= 2) {
        if (line.member < gap) {
            FOR_EACH(n, LINES) {
                local State *mine = shared + n * GROUP + item;
                *mine = join(o, pass, *mine, mine[gap * o.abreast.value]);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    FOR_EACH(n, LINES) totals[n] = shared[n * GROUP + item - line.member * o.abreast.value];
}

__attribute__((reqd_work_group_size(GROUP, 1, 1)))
#endif
kernel void run(PARAMETERS) {
#if TEAMS
    local State shared[PASSES][LINES * GROUP];
#endif
    const Operands o = OPERANDS;
    const Line line = find_line(o);
    if (!TEAMS && !line.is_real) return;
    const bool is_held = o.places <= HELD * TEAM;
    Inputs held[HELD];
    State totals[PASSES][LINES];

    FOR_EACH(pass, PASSES) {
        FOR_EACH(n, LINES) totals[pass][n] = start(o, pass);
        EACH_CHUNK(chunk) {
            if (pass == 0 || !is_held) load_chunk(o, line, chunk, held);
            // Summing by chunks loses less to rounding than one long sum.
            State part[LINES];
            FOR_EACH(n, LINES) part[n] = start(o, pass);
            FOR_EACH(i, HELD) if (PLACE < o.places) FOR_EACH(lane, WIDTH) {
                const int n = LINE_OF(lane);
                const State first = totals[0][n];
                const State one = term(o, pass, LOADED(held[i].at[lane]), POSITION(lane), first);
                part[n] = join(o, pass, part[n], one);
            }
            FOR_EACH(n, LINES) totals[pass][n] = join(o, pass, totals[pass][n], part[n]);
        }
#if TEAMS
        meet(o, line, pass, totals[pass], shared[pass]);
#endif
        FOR_EACH(n, LINES) totals[pass][n] = settle(o, pass, totals[pass][n]);
    }
    if (!line.is_real) return;

#if COLLAPSES
    if (line.member == 0) FOR_EACH(n, LINES) o.y[line.number * LINES + n] = finish(o, totals[0][n]);
#else
    EACH_CHUNK(chunk) {
        if (!is_held) load_chunk(o, line, chunk, held);
        FOR_EACH(i, HELD) if (PLACE < o.places) {
            Inputs y;
            FOR_EACH(lane, WIDTH) {
                const int n = LINE_OF(lane);
                const State first = totals[0][n], last = totals[PASSES - 1][n];
                const float x = LOADED(held[i].at[lane]);
                y.at[lane] = STORED(finish(o, x, POSITION(lane), first, last));
            }
            STORE(INPUT, o.y + line.first + PLACE * o.step, y.all);
        }
    }
#endif
}
