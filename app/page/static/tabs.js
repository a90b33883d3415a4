// A row of tabs. It is one stop for the Tab key, and the arrow keys move within it.

// `onChoose` is called with the `data-value` of a tab that the user has opened.
export function startTabs(list, onChoose) {
  const tabs = [...list.children];
  for (const tab of tabs) tab.onclick = () => onChoose(tab.dataset.value);
  list.onkeydown = (event) => {
    const at = tabs.indexOf(event.target);
    const index = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    const tab = tabs.at(index % tabs.length);
    tab.focus();
    tab.click();
  };
}

export function selectTab(list, value) {
  for (const tab of list.children) {
    tab.ariaSelected = tab.dataset.value === value;
    tab.tabIndex = tab.dataset.value === value ? 0 : -1;
  }
}
