// The periods that spend and traffic can cover. Days and months are those of the reports' own time zone.

import { get } from "./api.js";

const HOUR_MS = 3_600_000;

export const PERIOD_NAMES = { month: "this month", day: "today", hour: "in the last hour" };

let zone = "UTC"; // until a report names another

export async function readReport(by, period, signal) {
  const asked = bounds(period);
  const report = await get("report", signal, { by, ...asked });
  zone = report.tz;
  // The date there may differ from the one that was asked for.
  return period === "hour" || JSON.stringify(asked) === JSON.stringify(bounds(period))
    ? report
    : get("report", signal, { by, ...bounds(period) });
}

function bounds(period) {
  if (period === "hour") return { since: new Date(Math.floor((Date.now() - HOUR_MS) / 1000) * 1000).toISOString() };
  const format = new Intl.DateTimeFormat("en-US", { timeZone: zone, year: "numeric", month: "2-digit", day: "2-digit" });
  const { year, month, day } = Object.fromEntries(format.formatToParts().map((part) => [part.type, part.value]));
  return period === "month" ? { month: `${year}-${month}` } : { since: `${year}-${month}-${day}` };
}
