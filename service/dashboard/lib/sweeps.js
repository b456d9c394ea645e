// What follows from a sweep's record.

export const sweepTitle = (sweep) => sweep.name ?? sweep.id;

export const sweepLink = (id) => `#/sweeps/${id}`;

export const sweepPath = (id, rest = "") => `sweeps/${encodeURIComponent(id)}${rest}`;

export const memberCounts = ({ counts }) =>
  Object.entries(counts).map(([status, members]) => `${members} ${status}`).join(", ");
