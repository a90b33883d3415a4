"""The page: a form on the left, and on the right a panel that follows the jobs through the HTTP API.

Gradio lays the page out and draws the settings, but sends no request of its own: after one failed request it stops
all events and reloads the page. The scripts in `static/` talk to the server instead, and keep the form in the browser.

mount      puts the page on the server's app
form       the layout, with a field for each declared setting
routes     /page/: uploads, previews, submissions
preview    what the page shows of `validate`'s result
voices     a sentence in each voice
uploads    the files of forms that have not been submitted yet
static/    the scripts and styles: main.js joins form.js, on the left, to monitor.js, on the right;
           live.js is the Live tab
"""
