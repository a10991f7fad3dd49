// The camera images, cropped from one video in which they are tiled horizontally.

class CameraPanel {
  constructor() {
    const { cameras } = trace;
    this.canvases = cameras.map(({ name, size: [width, height] }) => {
      const canvas = createElement("canvas", { width, height, role: "img", ariaLabel: name });
      const caption = createElement("figcaption", { title: name }, createElement("bdi", {}, name));
      const figure = createElement("figure", {}, canvas, caption);
      figure.style.setProperty("--aspect", width / height);
      getElement("cameras").append(figure);
      return canvas;
    });
    // On a wide screen the cameras form a column whose width is limited by its height.
    const { style } = getElement("cameras");
    style.setProperty("--count", cameras.length);
    style.setProperty("--height-per-width", cameras.reduce((sum, { size }) => sum + size[1] / size[0], 0));
    style.setProperty("--max-width", trace.workspace ? "20cqw" : "34cqw");

    this.video = createElement("video", { muted: true, playsInline: true, preload: "auto" });
    this.video.addEventListener("loadedmetadata", () => this.draw());
    this.video.addEventListener("seeked", () => this.copyVideoFrame());
    this.video.addEventListener("error", () => {
      getElement("cameras").replaceChildren("This browser cannot decode H.264, so the images are not shown.");
    });
    const bytes = decodeBase64(getElement("video").textContent);
    this.video.src = URL.createObjectURL(new Blob([bytes], { type: "video/mp4" }));
    this.seekIndex = null;
    this.isSeeking = false;
  }

  /** Seeks to the current frame. At most one seek is pending; its completion triggers the next. */
  draw() {
    const index = Math.floor(view.frame / trace.video.stride);
    if (this.isSeeking || index === this.seekIndex || !this.video.readyState) return;
    [this.seekIndex, this.isSeeking] = [index, true];
    this.video.currentTime = (index + 0.5) / trace.video.fps;
  }

  copyVideoFrame() {
    let left = 0;
    for (const canvas of this.canvases) {
      const { width, height } = canvas;
      canvas.getContext("2d").drawImage(this.video, left, 0, width, height, 0, 0, width, height);
      left += width;
    }
    getElement("cameras").dataset.frame = this.seekIndex * trace.video.stride;
    this.isSeeking = false;
    this.draw();
  }
}
