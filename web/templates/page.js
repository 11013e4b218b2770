// What the page does without the server. Results are replaced whole, so every listener is on the document.
(() => {
  const on = (type, selector, act) =>
    document.addEventListener(type, (event) => {
      const target = event.target.closest?.(selector);
      if (target) act(target, target.closest(".comparison"));
    });

  // All clips of a comparison show the same frame.
  function showFrame(comparison, frame) {
    for (const clip of comparison.querySelectorAll(".frames")) {
      [...clip.children].forEach((image, index) => (image.hidden = index !== frame));
    }
    for (const slider of comparison.querySelectorAll(".frame")) slider.value = frame;
  }

  function setPlaying(comparison, playing) {
    comparison.classList.toggle("playing", playing);
    for (const button of comparison.querySelectorAll(".play")) button.textContent = playing ? "Pause" : "Play";
  }

  setInterval(() => {
    for (const comparison of document.querySelectorAll(".comparison.playing")) {
      if (comparison.closest("details:not([open])")) continue;
      const slider = comparison.querySelector(".frame");
      const tick = Math.floor((performance.now() * comparison.dataset.fps) / 1000);
      if (tick !== comparison.tick) showFrame(comparison, (slider.valueAsNumber + 1) % (Number(slider.max) + 1));
      comparison.tick = tick;
    }
  }, 8);

  on("click", ".play", (_, comparison) => setPlaying(comparison, !comparison.classList.contains("playing")));
  on("input", ".frame", (slider, comparison) => {
    setPlaying(comparison, false);
    showFrame(comparison, slider.valueAsNumber);
  });

  on("click", ".enlarge", (button, comparison) => {
    const dialog = comparison.querySelector("dialog");
    const shown = button.classList.contains("patched") ? [comparison.querySelector(".enlarge"), button] : [button];
    dialog.querySelector(".layers").replaceChildren(...shown.map((one) => one.firstElementChild.cloneNode(true)));
    dialog.querySelector("h2").textContent = shown.map((one) => one.dataset.label).join(" | ");
    dialog.querySelector(".divider").hidden = shown.length === 1;
    dialog.showModal();
  });
  on("input", ".divider", (slider) => slider.parentElement.style.setProperty("--divide", `${slider.value}%`));

  // Gradio ignores a click in silence once the server has stopped, or has restarted and forgotten the sign-in.
  on("click", ".actions button", async () => {
    const answer = await fetch("gradio_api/login_check").catch(() => null);
    document.getElementById("signed-out").hidden = answer?.status !== 401;
    document.getElementById("unreachable").hidden = answer !== null && answer.status < 500;
    document.querySelector(".connection:not([hidden])")?.scrollIntoView({ block: "nearest" });
  });
})();
