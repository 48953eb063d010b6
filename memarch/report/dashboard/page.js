// Drawing the whole page from its address, and keeping the reader's place while it is redrawn.

let drawnFor;

function redraw() {
  const focused = document.activeElement,
    before = focused.getBoundingClientRect().top,
    main = document.querySelector("main");
  const inPage = main.contains(focused),
    scrolled = scrollY;
  readView();
  // A card opens over the page as it is, so that closing it returns the focus.
  const wanted = JSON.stringify([main.clientWidth, [...address].filter(([key]) => key !== "card")]);
  if (wanted !== drawnFor) {
    drawnFor = wanted;
    for (const draw of [
      drawBar,
      drawAnswer,
      drawScorecard,
      drawCompare,
      drawCurves,
      drawCosts,
      drawMaps,
      drawExtras,
      drawProblems,
    ])
      draw();
    const again = focused.id && byId(focused.id);
    scrollTo(scrollX, scrolled);
    if (again) again.focus({ preventScroll: true });
    if (again && inPage) scrollBy(0, again.getBoundingClientRect().top - before);
  }
  drawCard();
}

function openAddress() {
  address = new URLSearchParams(location.hash.slice(1));
  redraw();
}

document.title = `memarch: ${report.name}`;
byId("name").textContent = report.name;
byId("about").textContent = report.about;
wireBar();
wireCard();
openAddress();
window.onhashchange = openAddress;
let resizing;
window.onresize = () => {
  clearTimeout(resizing);
  resizing = setTimeout(redraw, 100);
};
