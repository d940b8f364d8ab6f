{{- /* Writes a value as JSON, and escapes the characters that JSON allows and YAML does not. */}}
{{- define "lapstrake.json" }}
{{- $text := toJson . }}
{{- range regexFindAll `[\x{7f}-\x{9f}\x{feff}\x{fffe}\x{ffff}]` $text -1 }}
{{- $text = replace . (printf "%+q" . | trimAll `"`) $text }}
{{- end }}
{{- $text }}
{{- end }}
