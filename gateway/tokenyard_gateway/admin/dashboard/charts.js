// Bars and curves.

import { el } from "./dom.js";

// Each part is [class, share of the whole, the share left empty before it].
export function bar(parts) {
  return el(".bar", parts.map(([kind, share, offset = 0]) => {
    const part = el(`.fill.${kind}`);
    part.style.width = `${100 * Math.min(share, 1)}%`;
    part.style.marginLeft = `min(${100 * offset}%, 100% - 3px)`;
    part.hidden = !share && !offset;
    return part;
  }));
}

// Gaps in `values` stay gaps. The target is drawn only if it would not flatten the curve.
export function sparkline(values, target = null) {
  const svgElement = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const highest = Math.max(...values.map((value) => value ?? 0)) || target || 1;
  const top = target && target < 4 * highest ? Math.max(highest, target) : highest;
  const y = (value) => (40 - (38 * value) / top).toFixed(1);
  const chart = svgElement("svg");
  chart.setAttribute("viewBox", `0 0 ${values.length - 1} 42`);
  chart.setAttribute("preserveAspectRatio", "none");
  chart.setAttribute("aria-hidden", "true");
  const draw = (kind, shape) => {
    const path = chart.appendChild(svgElement("path"));
    path.setAttribute("class", kind);
    path.setAttribute("d", shape);
  };
  draw("floor", `M0 ${y(0)}H${values.length - 1}`);
  if (target && target <= top) draw("target", `M0 ${y(target)}H${values.length - 1}`);
  const point = (value, at) => `${values[at - 1] == null ? "M" : "L"}${at} ${y(value)}h0`;
  draw("curve", values.map((value, at) => (value === null ? "" : point(value, at))).join(""));
  return chart;
}
