"""What WhatsApp writes in a person's name: known by the export's own marks, or else by its wording."""

import re

# An export from an iPhone has U+200E before each such line. One from Android has only <...> around attachments.
# For the rest, a row a language: messages that were deleted or have not arrived, missed calls, and places.
_PHRASES = (
    "This message was deleted|You deleted this message|Waiting for this message",
    "Se eliminó este mensaje|Este mensaje fue eliminado|Eliminaste este mensaje|Esperando (el|este) mensaje",
    "(Llamada( de voz)?|Videollamada)( grupal)? perdida|Ubicación en tiempo real compartida",
    "Mensagem apagada|Es[st]a mensagem foi apagada|(Você apagou|Apagou) es[st]a mensagem|Aguardando (esta )?mensagem",
    "(Chamada|Ligação) de (voz|vídeo) perdida|Localização em tempo real compartilhada",
    "Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|Warte auf diese Nachricht",
    "Verpasster (Sprach|Video)anruf|Live-Standort (wird )?geteilt",
    "Ce message a été supprimé|Vous avez supprimé ce message|En attente de ce message|Appel (vocal|vidéo) manqué",
    "Questo messaggio è stato eliminato|Hai eliminato questo messaggio|(Chiamata vocale|Videochiamata) persa",
    "Dit bericht is verwijderd|(U hebt|Je hebt) dit bericht verwijderd|Gemiste (spraak|video)oproep",
    "Pesan ini (telah )?dihapus|Anda (telah )?menghapus pesan ini|Panggilan (suara|video) tak terjawab",
    "Bu mesaj silindi|Bu mesajı sildiniz|Cevapsız (sesli|görüntülü) arama",
    "(Данное|Это) сообщение удалено|Вы удалили (данное|это) сообщение|Пропущенный (аудио|видео)звонок",
)
_ATTACHED = (
    "file attached|archivo adjunto|arquivo anexado|Datei angehängt|fichier joint|file allegato|bestand bijgevoegd"
    "|file terlampir|dosya ekli|файл добавлен"
)
_EDITED = (
    "This message was edited|Se editó este mensaje|Mensagem editada|Es[st]a mensagem foi editada"
    "|Diese Nachricht wurde bearbeitet|Ce message a été modifié|Questo messaggio è stato modificato"
    "|Dit bericht is bewerkt|Pesan ini diedit|Bu mesaj düzenlendi|Сообщение изменено"
)

PLACEHOLDER = re.compile(
    rf"\u200e.*|.*\u200e<[^<>]+>|<[^<>]+>|\w+( card)? omitted|(?P<file>.+) \((?:{_ATTACHED})\)|null"
    rf"|(?i:{'|'.join(_PHRASES)})\.?"
    r"|(?i:(missed|silenced) (group )?(voice |video )?call|(group )?(voice|video) call)"
    r"([.,] .*(call back|answer|\d.*))?"
    r"|(?i:live location shared|location: (https?://\S+|[-\d., ]+))|\w+ ?: https?://maps\.\S+\?q=[-\d.,]+"
)
"""A whole line that nobody typed."""

EDIT_MARK = re.compile(rf"\u200e?<(?:{_EDITED})\.?>$|(?<=\S )\u200e<[^<>:]+>$")
"""What follows a message that was edited. An attachment's mark differs by its colon."""

POLL = re.compile(r"\W?[^\W\d_]+:\n(.*\n)+\W?[^\W\d_]+: .*\(\D*\d+\D*\)\s*")  # down to "OPTION: Soup (1 vote)"
