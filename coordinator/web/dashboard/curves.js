// A job's history as lines to plot.

// A point's columns, as History writes them.
const COLUMNS = {
  step: 0, loss: 1, tokens: 2, steps: 3, least: 4, most: 5, lr: 7, norm: 8, aux: 9, busiest: 10, idlest: 11,
};
const TONES = 8;

// The CSS class that colours the line with this index.
export const tone = (index) => `tone-${index % TONES}`;

// The points of a series that have a value in `column`.
export const pointsOf = (series, column) => series.points.filter((row) => row[COLUMNS[column]] != null)
  .map((row) => ({ step: row[COLUMNS.step], value: row[COLUMNS[column]] }));

// The losses, each with the range of the samples that it stands for.
export const lossesWithRange = (series) => series.points.filter((row) => row[COLUMNS.loss] != null).map((row) =>
  ({ step: row[COLUMNS.step], value: row[COLUMNS.loss], least: row[COLUMNS.least], most: row[COLUMNS.most] }));

export const lowest = (points) => points.reduce((a, b) => (b.value < a.value ? b : a), points[0]);

// A line over all validation data, and then one for each named set.
export function validationLines(history) {
  const sets = Object.entries(history.validation_sets);
  return [
    { label: sets.length ? 'all sets' : 'validation', series: history.validation, colour: 'validation' },
    ...sets.map(([label, series], index) => ({ label, series, colour: tone(2 + index) })),
  ].map(({ label, series, colour }) => ({ label, colour, points: pointsOf(series, 'loss'), hasDots: true }));
}
