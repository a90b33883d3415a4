// What the browser keeps across a reload: small values in Web Storage, and files in IndexedDB.

const VERSION = 1;
const KEEP_FILES_DAYS = 7; // of a form whose tab was closed
const scoped = (name) => `warmtalk-${VERSION}:${location.pathname}:${name}`; // a proxy may serve several of us

// Each tab has its own values. A new tab starts from the `shared` ones that any tab saved last.
export function loadValue(name) {
  try {
    return JSON.parse(sessionStorage.getItem(scoped(name)) ?? localStorage.getItem(scoped(name)));
  } catch {
    return null;
  }
}

// Returns whether it was saved: a browser may be full, or set to store nothing.
export function saveValue(name, value, { shared = false } = {}) {
  try {
    for (const storage of shared ? [sessionStorage, localStorage] : [sessionStorage]) {
      storage.setItem(scoped(name), JSON.stringify(value));
    }
    return true;
  } catch {
    return false;
  }
}

let database;

async function transact(mode, operate) {
  database ??= new Promise((resolve, reject) => {
    const request = indexedDB.open(scoped("files"));
    request.onupgradeneeded = () => request.result.createObjectStore("files");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  const transaction = (await database).transaction("files", mode);
  const request = operate(transaction.objectStore("files"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const saveBlob = (key, blob) =>
  transact("readwrite", (files) => files.put({ blob, savedAt: Date.now() }, key)).then(
    () => true,
    () => false,
  );
export const loadBlob = (key) =>
  transact("readonly", (files) => files.get(key)).then(
    (row) => row?.blob,
    () => {},
  );

// Another tab may have the same file in its form. It is told, so that it can store the file again.
const deletions = new BroadcastChannel(scoped("deletions"));
export const deleteBlob = (key) =>
  transact("readwrite", (files) => files.delete(key)).then(
    () => deletions.postMessage(key),
    () => {},
  );
export const onBlobDeleted = (callback) => deletions.addEventListener("message", ({ data }) => callback(data));

export function deleteOldBlobs(keysInUse) {
  const oldest = Date.now() - KEEP_FILES_DAYS * 86400e3;
  return transact("readwrite", (files) => {
    const request = files.openCursor();
    request.onsuccess = ({ target: { result: cursor } }) => {
      if (cursor && cursor.value.savedAt < oldest && !keysInUse.includes(cursor.key)) cursor.delete();
      cursor?.continue();
    };
    return request;
  }).catch(() => {});
}
