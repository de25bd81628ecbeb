# Makes the section 3 pages from public headers, so that they cannot differ from them:
#   awk -v out=FOLDER -v version=VERSION -f pages.awk tensorferry.h
# A header's page has its opening comment and all of its declarations. A function's page has its
# comment, or that of the function right above it, and the types and flags that it uses.

function literal(text) {
    gsub(/\\/, "\\e", text)
    gsub(/-/, "\\-", text)
    gsub(/'/, "\\(aq", text)
    return "\\&" text
}

# `code` turns italic and names turn bold. Indented lines are kept as they are.
function prose(text,    lines, count, i, line, result, head, is_table) {
    count = split(text, lines, "\n")
    for (i = 1; i <= count; i++) {
        line = lines[i]
        sub(/^ *(\/\*\*?|\*) ?/, "", line)
        sub(/ *\*\/$/, "", line)
        if ((line ~ /^  /) != is_table)
            result = result ((is_table = !is_table) ? ".EX\n" : ".EE\n")
        if (line == "") {
            result = result ".PP\n"
            continue
        }
        line = literal(line)
        while (!is_table && match(line, /`[^`]+`|ferry_[a-z0-9_]+|FERRY_[A-Z0-9_]+/)) {
            head = substr(line, RSTART, RLENGTH)
            head = gsub(/`/, "", head) ? "\\fI" head : "\\fB" head
            result = result substr(line, 1, RSTART - 1) head "\\fR"
            line = substr(line, RSTART + RLENGTH)
        }
        result = result line "\n"
    }
    return result (is_table ? ".EE\n" : "")
}

function begin_page(name, summary) {
    page = out "/" name ".3"
    printf ".TH %s 3 \"\" \"tensorferry %s\"\n.nh\n.ad l\n", toupper(name), version > page
    printf ".SH NAME\n%s \\- %s\n", name, summary > page
    printf ".SH SYNOPSIS\n.EX\n#include <%s.h>\n", header > page
}

function first_clause(comment) {
    gsub(/\n *\*|\/\*\*?|\*\/|`/, "", comment)
    sub(/^ */, "", comment)
    sub(/([.;:] |[.] *$).*/, "", comment)
    return literal(tolower(substr(comment, 1, 1)) substr(comment, 2))
}

function function_page(f,    i, types, related) {
    begin_page(names[f], comments[f] ? first_clause(comments[f]) : "a call of libtensorferry")
    printf "\n%s\n.EE\n.SH DESCRIPTION\n%s", literal(prototypes[f]), prose(comments[f]) > page
    for (i = 1; i <= type_count; i++)
        if (prototypes[f] ~ type_names[i] "[ *]")
            types = types "\n" type_texts[i] "\n"
    if (types)
        printf ".SH TYPES\n.EX\n%s.EE\n", literal(substr(types, 2)) > page
    if (prototypes[f] ~ /^int /)
        print ".SH ERRORS\nA negative result is an errno, and\n.BR ferry_last_error (3)\n" \
              "then gives the cause and the fix.\n.BR tensorferry (3)\nlists them." > page
    for (i = 1; i <= function_count; i++)
        if (i != f && sections[i] == sections[f])
            related = related ".BR " names[i] " (3),\n"
    printf ".SH SEE ALSO\n%s.BR %s (3)\n", related, header > page
    close(page)
}

function finish_header(    f) {
    sub(/^[^:]*: /, "/* ", opening)
    begin_page(header, first_clause(opening))
    sub(/^[^\n]*\n \*\n/, "", opening)
    printf ".EE\n.PP\nLink with\n.IR \"pkg\\-config \\-\\-libs tensorferry\" .\n" > page
    printf ".SH DESCRIPTION\n%s.SH DECLARATIONS\n.EX\n%s\n.EE\n", prose(opening), literal(body) > page
    print ".SH SEE ALSO\n.BR ferry (1),\n.BR ferryd (8)" > page
    close(page)
    for (f = 1; f <= function_count; f++)
        function_page(f)
    function_count = type_count = 0
    opening = body = ""
}

FNR == 1 {
    if (NR > 1)
        finish_header()
    header = FILENAME
    gsub(/.*\/|\.h$/, "", header)
    state = "opening"
}

state == "opening" {
    opening = opening (FNR > 1 ? "\n" : "") $0
    if (/\*\/$/)
        state = ""
    next
}

/^#(if|endif|include|pragma|define TENSORFERRY)|^extern "C"|^}$/ { next }
$0 != "" || body ~ /[^\n]\n$/ { body = body $0 "\n" }
/^\/\* ----/ { section++; flags = ""; next }
$0 == "" && !state { comment = ""; next }

!state {
    if (/^\/\*/)
        state = "comment"
    else if (/^(typedef .*|enum )\{/)
        state = "type"
    else if (/^[a-z].*ferry_[a-z0-9_]+\(/ && !/^typedef/)
        state = "function"
    text = ""
}

state { text = text (text ? "\n" : "") $0 }

state == "comment" && /\*\/$/ {
    comment = text
    state = ""
}

# An enum with no name holds the flags of the struct after it.
state == "type" && /^(}|[a-z].*}).*;/ {
    if (text ~ /^enum/) {
        flags = text "\n\n"
    } else {
        type_names[++type_count] = substr($NF, 1, length($NF) - 1)
        type_texts[type_count] = flags (comment ? comment "\n" : "") text
        flags = ""
    }
    state = ""
}

state == "function" && /\);/ {
    match(text, /ferry_[a-z0-9_]+\(/)
    names[++function_count] = substr(text, RSTART, RLENGTH - 1)
    prototypes[function_count] = text
    comments[function_count] = comment
    sections[function_count] = section
    state = ""
}

END { finish_header() }
