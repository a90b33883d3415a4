// Joins Gradio's widgets to the page's own modules. See `_connect_widgets` in form.py.
async (declared) => {
  window.widgets = {
    ...declared,
    setValues(values) {
      this.values = values;
      document.getElementById("set-values").click();
    },
  };
  try {
    const { start } = await import(new URL("page/static/main.js", location));
    await start(window.widgets);
  } catch (error) {
    document.getElementById("server").textContent = "The page did not load in full: reload it";
    throw error;
  }
}
